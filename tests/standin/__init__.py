"""A stand-in for IBM's service on 127.0.0.1, which the real, unpatched client talks to."""
