# Snakemake applies this to every run, on a cluster too.
rerun-triggers: [mtime]  # a finished job's inputs are ancient, which leaves names as the only trigger
drop-metadata: true
ignore-incomplete: true  # outputs are renamed into place, so one that exists is whole
scheduler: greedy
show-failed-logs: true
quiet: [reason]  # each job says why it runs, which says more than a list of its missing files
