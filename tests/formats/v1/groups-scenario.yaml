version: 1
workload: {pattern: All-to-All, size: 1M, shuffle: true, groups: 2}
