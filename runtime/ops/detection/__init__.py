"""These ops are the layers of object detectors: priors, proposals, region pooling and suppression."""
