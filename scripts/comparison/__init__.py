"""Benchmarks the chaincrf command against its peers. The entry point is `scripts/compare.py`."""
