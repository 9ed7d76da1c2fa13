//! Reasons of the task `reclaim`.

reasons! {
    Waiting old_snapshot(holder, remedy)
        "{holder} holds an old snapshot, so vacuum cannot remove deleted rows",
        "{remedy}";
    Waiting table_in_use(table)
        "Vacuum could not shrink the file of {table}: other transactions kept using the table",
        "The worker tries again by itself; otherwise run CALL prune_all('{{reclaim}}') at a quieter time.";
    Waiting index_in_use(command, bytes)
        "{command} was stopped: long transactions kept using the index",
        "The worker tries again by itself; with Synapse stopped, CALL prune_all(offline => true) gives back {bytes}.";
    Waiting tried_in_vain(file, bytes)
        "About {bytes} stay in {file} for now, because the worker's last attempt to shrink it freed no space",
        "The worker tries again at growing intervals. To try now and see the cause, run CALL prune_all('{{reclaim}}').";
    Waiting rows_about_to_go(bytes, table)
        "About {bytes} of {table} will be given back after the marked state groups are removed",
        "To shrink the table now, run CALL prune_all('{{reclaim}}').";
    Waiting move_gave_way(table, why)
        "Stopped shrinking {table} for now: {why}",
        "The worker goes on from here by itself; otherwise run CALL prune_all('{{reclaim}}') later.";
    Waiting command_gave_way(process, command)
        "{command} was stopped, because process {process} was waiting for it",
        "The worker goes on from here by itself; otherwise run CALL prune_all('{{reclaim}}') later.";
    Waiting command_blocked(command, process)
        "{command} waited too long for the transaction of process {process}",
        "It may be a backup; see pg_stat_activity. Once it has ended, CALL prune_all('{{reclaim}}').";
    Waiting command_interrupted(command)
        "{command} was interrupted",
        "The worker goes on from here by itself; otherwise run CALL prune_all('{{reclaim}}') again.";
    Waiting no_room(what, shortage)
        "{what}",
        "{shortage}";
    Refused library_replaced()
        "The library file of synapse_prune has been replaced since this session loaded it",
        "Connect again, run ALTER EXTENSION synapse_prune UPDATE, and repeat the call.";
    Done row_breaks_constraint(bytes, table, message, sqlstate)
        "About {bytes} stay in {table}, because one of its old rows breaks a NOT VALID constraint: \
         {message} (SQLSTATE {sqlstate})",
        "Correct that row, or stop Synapse and run VACUUM FULL {table}.";
    Failed duplicate_rows(table, message, sqlstate)
        "Table {table} was left alone, because it has the same key twice under a unique index: \
         {message} (SQLSTATE {sqlstate})",
        "Run SET enable_indexscan = off and SET enable_bitmapscan = off, select the rows with that key and their ctid, \
         delete all but one by ctid, and run REINDEX TABLE CONCURRENTLY {table}.";
    Failed command_failed(command, message, sqlstate, hint)
        "{command} failed: {message} (SQLSTATE {sqlstate})",
        "{hint}";
}
