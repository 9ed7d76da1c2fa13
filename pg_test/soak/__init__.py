"""The long tests: crashes beside a busy Synapse, federation, the launcher's memory, and the simulation."""
