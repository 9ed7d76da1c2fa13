//! Reasons of the tasks `state_groups` and `compress`.

reasons! {
    Refused split_databases(evidence)
        "{evidence}, so Synapse seems to keep its state and its events in different databases",
        "In the database with the state, set synapse_prune.main_server: see docs/two-databases.md. \
         In the other, add -state_groups, -compress to synapse_prune.tasks.";
    Refused no_main_server()
        "synapse_prune.main_server is not the name of a foreign server of dblink_fdw",
        "Run CREATE EXTENSION dblink, CREATE SERVER and CREATE USER MAPPING: see docs/two-databases.md. \
         Give only the server's name, never a password.";
    Refused wrong_main_database(evidence)
        "synapse_prune.main_server does not lead to this homeserver's main database. {evidence}",
        "Correct its host and dbname with ALTER SERVER, as homeserver.yaml gives them. Let any restore finish.";
    Refused stale_main_database(groups)
        "The main database looks like an old copy: it has no recent event, and uses none of the {groups} newest state groups",
        "Correct its host and dbname with ALTER SERVER. If they are right, change the topic of any room.";
    Refused main_is_standby()
        "synapse_prune.main_server leads to a standby, which may lag behind Synapse",
        "Give the primary's host with ALTER SERVER.";
    Refused main_lacks_rights(role, tables)
        "In the main database, role {role} may not read {tables}",
        "See that it has USAGE on their schema. Run GRANT SELECT ON {tables} TO {role} there.";
    Refused main_has_twin_indexes(table)
        "In the main database, {table} has more than one index on state_group, and they cannot be compared from here",
        "Drop the one that Synapse did not create.";
    Refused old_synapse(version)
        "Synapse's schema (version {version}) is too old for state groups to be removed safely",
        "Upgrade Synapse to 1.126 or later. The stream tasks work meanwhile.";
    Refused half_restored(evidence)
        "{evidence}, so a restore or port seems to be under way",
        "Let it finish and start Synapse. If none is running, see prune_check().";
    Refused missing_column(table, column)
        "Table {table} lacks the column {column}",
        "Upgrade synapse_prune to a release that knows this schema. Other tasks go on meanwhile.";
    Refused extra_column(table, column)
        "Column {column} of {table} is unknown, and prune_undo() could not put its values back",
        "If it is yours, drop it; only automatically filled columns, such as a bigserial key, are allowed. \
         If it is Synapse's, upgrade synapse_prune.";
    Refused unknown_reference(column)
        "Column {column} is unknown, and may refer to state groups",
        "If it is yours, drop it or its foreign key, or move its table to another schema. \
         If it is Synapse's, upgrade synapse_prune.";
    Refused unreadable_compressor_table(table, role)
        "Synapse's role cannot read {table}, where synapse_auto_compressor names groups that must stay",
        "As a superuser, run GRANT SELECT ON {table} TO {role}, or drop that tool's tables if you no longer run it.";
    Refused compressor_table_elsewhere(table)
        "Table {table} of synapse_auto_compressor is outside Synapse's schema, so the groups it needs are unknown",
        "If you no longer run that tool, drop its tables. Otherwise move them to Synapse's schema, \
         and put that schema first in the tool's search_path.";
    Refused two_compressors()
        "The tables of synapse_auto_compressor are here, and it could rewrite a group at the same time as compress",
        "Take that tool out of cron, let any run of it finish, and drop its tables: see prune_check().";

    Waiting main_unreachable(message)
        "The main database could not be read: {message}",
        "Nothing is removed meanwhile. If this lasts, check the foreign server, its user mapping and the network.";
    Waiting grace_period(marked, due, condition)
        "{marked}, and can be removed after {due}{condition}",
        "";
    Waiting no_new_event(marked, event, since)
        "{marked}, but Synapse has stored no {event} since {since}",
        "Change the topic of any room, or stop Synapse and use offline => true.";
    Waiting no_handshake(marked, since)
        "{marked}, but PostgreSQL has counted no insert by Synapse into state_groups_persisting since {since}",
        "Send a message in any room, and call again in a minute. If Synapse has been rolled back to before 1.124, \
         upgrade it, or stop it and use offline => true.";
    Waiting partial_state_room(room)
        "Unused state groups stay in rooms whose full state Synapse is still fetching, such as {room}",
        "They are removed once it has finished, or with Synapse stopped and offline => true.";
    Waiting check_postponed(groups, at)
        "{groups} will be checked and removed at {at}",
        "";
    Waiting search_postponed(at)
        "Older state groups may have become unused; the worker checks all of them at {at}",
        "";
    Waiting groups_locked(groups)
        "Left {groups} for the next run: another transaction holds locks there",
        "";
    Waiting room_busy(room, why)
        "Postponed room {room}: {why}",
        "The next run goes on from here.";
    Waiting purge_under_way()
        "Synapse is deleting a room or purging its history",
        "Pruning goes on once it has finished.";
    Waiting schema_in_use()
        "Another transaction is creating something in Synapse's schema, or is pruning state groups",
        "The next run goes on from here.";
    Waiting outside_compressor(room)
        "Unused state groups stay until synapse_auto_compressor has processed them, as in room {room}",
        "If you no longer run that tool, drop its tables: see prune_check().";

    Done damaged_room(room)
        "Left the damaged room {room} alone: its latest state is incomplete",
        "See prune_check().";
    Done damaged_group(room, group, fault)
        "Left room {room} alone: state group {group} {fault}",
        "See prune_check(thorough => true).";
    Done odd_state_row(group, table)
        "State group {group} has a row in {table} that names another room",
        "If the group's other rows belong with it, correct that row's room_id; otherwise delete the row.";
    Done cannot_put_back(message)
        "Its state groups were kept, because they could not be brought back by prune_undo(): {message}",
        "Validate or drop that constraint, or drop that trigger or rule.";
    Done state_too_large(room)
        "Left room {room} alone: its state is too large to hold in memory",
        "";

    Failed state_read_back_wrong(room, group)
        "State group {group} of {room} did not read back as it was before, so the change was undone",
        "Look for triggers or rules on Synapse's state tables and check their indexes; failing that, report this as a bug.";
}
