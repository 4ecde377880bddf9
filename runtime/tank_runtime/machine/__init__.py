"""What this machine has: its CPU, its GPUs and their memory. Each IREE driver has one record here."""
