"""The `fourstroke` commands, and the supervisor behind `serve`."""
