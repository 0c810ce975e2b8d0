"""One file per check: observations in, symptoms out."""
