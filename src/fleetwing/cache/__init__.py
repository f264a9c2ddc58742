"""The paged KV cache: which block holds which tokens. It moves blocks, but never looks inside one."""
