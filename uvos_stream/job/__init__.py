"""The Ray-independent parts of a batch job: planning, resume rules, stages and the summary."""
