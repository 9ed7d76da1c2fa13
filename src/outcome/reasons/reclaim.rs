//! Reasons of the task `reclaim`.

reasons! {
    Waiting old_snapshot(holder, remedy)
        "{holder} holds an old snapshot, so vacuum cannot remove deleted rows",
        "{remedy}";
    Waiting table_in_use(table)
        "Vacuum could not cut off the end of {table}: other transactions kept using the table",
        "The next run tries again.";
    Waiting move_gave_way(table, why)
        "We stood back from moving rows of {table}: {why}",
        "The next run goes on from here.";
    Waiting command_gave_way(process, command)
        "Process {process} was waiting for {command}, so we stopped it",
        "The next run goes on from here.";
    Waiting command_blocked(command, process)
        "{command} waited too long for the transaction of process {process}",
        "The next run tries again.";
    Waiting command_interrupted(command)
        "{command} was interrupted",
        "The next run goes on from here.";
    Waiting no_room(what, shortage)
        "{what}",
        "{shortage}";
    Failed command_failed(command, message)
        "{command} failed: {message}",
        "";
}
