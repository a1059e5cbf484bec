version: 1
topology: {collide: true}
workload: {pattern: pairs, size: 2 MB, pairs: [[0, 1], [2, 3]]}
