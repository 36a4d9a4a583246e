"""The checks that a nightly run must pass: its profile, compared with those of the accepted runs before it."""
