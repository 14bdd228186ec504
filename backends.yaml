# The backends that `backend="NAME"` and `--backend NAME` know. docs/backends.md lists every key.
#
# To add a profile, or to change single keys of one, put a backends.yaml in the folder you work in,
# or name a file in LEARNOBS_BACKENDS. Tokens do not belong in either: IBM profiles use the account
# saved with QiskitRuntimeService.save_account.

statevector:
  kind: statevector
  description: The built-in exact simulator

statevector_noisy:
  kind: statevector
  description: The built-in simulator with the gates, coupling and noise of a fake IBM device
  device: fake_kingston
  shots: 1024

aer_statevector:
  kind: aer
  description: Aer, exact

aer_shots:
  kind: aer
  description: Aer, sampled
  shots: 1024

aer_noisy:
  kind: aer
  description: Aer with the gates, coupling and noise of a fake IBM device
  device: fake_kingston
  shots: 1024

# Resilience level 0: higher levels round shots up to blocks of 64, and a learned observable
# absorbs readout error anyway.
ibm:
  kind: ibm
  description: IBM hardware in job mode
  mode: job
  shots: 1024
  resilience_level: 0

ibm_batch:
  kind: ibm
  description: IBM hardware in a batch
  mode: batch
  shots: 1024
  resilience_level: 0

ibm_session:
  kind: ibm
  description: IBM hardware in a session (paid plans; billed by the clock)
  mode: session
  shots: 1024
  resilience_level: 0
