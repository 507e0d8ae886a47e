"""The parts of a TMA pipeline that workloads share. Each exists once."""
