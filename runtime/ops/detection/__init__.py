"""The layers of object detectors: priors, proposals, region pooling and suppression."""
