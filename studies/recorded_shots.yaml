description: >
  Which of six IBM devices ran a job, from 10 to 1,000 of the shots that each returned.
  docs/studies.md says where the data is from, and how to make its two files.

data:
  measurements: ibm_fingerprint.npz
  file: ibm_fingerprint.csv
  target: device

sweep:
  shots: [10, 30, 100, 300, 1000]

seeds: 10
