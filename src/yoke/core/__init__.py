"""Requests, scheduling, KV blocks and the step loop. No tensors, text or HTTP."""
