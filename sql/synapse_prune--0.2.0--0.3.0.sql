\echo Use "ALTER EXTENSION synapse_prune UPDATE" to load this file. \quit

SELECT synapse_prune.wake_worker();
