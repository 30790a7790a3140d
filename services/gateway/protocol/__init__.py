"""This package defines the request, the fields and the errors that all wire formats share."""
