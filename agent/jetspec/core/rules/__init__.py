"""NVIDIA's guidance, as rules that can be judged before any restart."""
