# The sweep that the job scripts run. Paths are relative to this file.
dataset: voc
methods: [pop, ft]
# Precision is part of every job's key. With `auto` it would depend on the node.
precision: bf16
