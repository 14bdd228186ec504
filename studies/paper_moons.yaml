description: >
  The paper's moons, to copy and change. `learnobs reproduce moons` runs these four variants on
  draws of its own, and adds the paper's figures. 60 fits.

data:
  - {name: moons, noise: 0.1, test_rows: 100, label: noise 0.1}
  - {name: moons, noise: 0.2, test_rows: 100, label: noise 0.2}
  - {name: moons, noise: 0.3, test_rows: 100, label: noise 0.3}

model:
  circuit: layered
  num_qubits: 4
  solver: gradient
  locality: 1

variants:
  z: {observable: z, locality: null}
  shared: {observable: local, observable_optimizer: shared}
  separate: {observable: local}
  scaled-z: {observable: diagonal, initial_observable: [[1, -1], [1, -1]]}

seeds: 5
