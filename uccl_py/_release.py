"""The release. It is here as well as in the package's metadata, which not every install has."""

__version__ = "0.2.0"
