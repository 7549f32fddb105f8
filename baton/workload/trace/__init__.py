"""The steps of reading a trace file, which `baton.workload.reading` puts together."""
