"""The long tests: crashes beside a busy Synapse, the launcher's memory, and the simulation."""
