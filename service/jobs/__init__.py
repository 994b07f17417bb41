"""Long work, kept on disk as <models>/.jobs/<id>/, so that it is seen after a restart and by every replica."""

from twinfer.service.jobs.folder import BUNDLE
from twinfer.service.jobs.runner import MAX_KEPT, Jobs

__all__ = ["BUNDLE", "MAX_KEPT", "Jobs"]
