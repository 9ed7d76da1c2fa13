-- The installed files work together. This database has no Synapse, so pruning is refused.
\set VERBOSITY terse
\pset format unaligned
CREATE EXTENSION synapse_prune;
SET client_min_messages = error;
SELECT task, status FROM prune_now(ARRAY['state_groups'], dry_run => true);
SELECT count(path) AS updates FROM pg_extension_update_paths('synapse_prune'), pg_extension
WHERE extname = 'synapse_prune' AND source = '0.1.0' AND target = extversion;
DROP EXTENSION synapse_prune;
