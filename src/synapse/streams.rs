//! The catalogue of Synapse's streams.
