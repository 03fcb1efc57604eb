"""Threads and memory limits: what a call may use of the machine."""
