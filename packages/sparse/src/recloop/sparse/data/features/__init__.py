"""The feature spec: per-column encoders, their fitting, and attribute joins."""
