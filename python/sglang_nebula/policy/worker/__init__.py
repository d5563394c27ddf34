"""What a worker decides within its leases: its batches, their depth, and what to restore and write back."""
