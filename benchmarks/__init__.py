"""`make bench`: times every workload through its interfaces, beside a plain baseline."""
