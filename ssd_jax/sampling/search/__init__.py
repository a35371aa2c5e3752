"""The searches, which choose among several candidates for one sample."""
