description: >
  How many shots the paper's circuit needs on two moons, for three families of observables, with
  its angles frozen (solver "observable") or trained (solver "alternating"). 300 fits.

data: {name: moons, noise: 0.2, train_rows: 200, test_rows: 1000}

model:
  circuit: layered
  num_qubits: 4
  num_layers: 2
  backend: statevector  # it samples when given shots; aer_shots or statevector_noisy go here too
  predict_shots: 1024

sweep:
  observable: [local, diagonal, pairs]
  solver: [observable, alternating]
  shots: [1, 4, 16, 64, 256]

seeds: 10
