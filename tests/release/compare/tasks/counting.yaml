group: own_counting
task: [own_after, own_next]
