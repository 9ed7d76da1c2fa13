//! Reasons of the tasks `abandoned_rooms` and `remote_history`.

reasons! {
    Refused room_age_too_short(setting, age)
        "synapse_prune.{setting} is {age}, which is less than a day",
        "Give at least a day, as '30 days'.";
    Refused unknown_exempt_room(room)
        "synapse_prune.exempt_rooms names \"{room}\", which is not the id of a room here",
        "Correct it or take it out. Give ids, as '!abc:example.org', not aliases, with commas between.";
    Refused purge_takes_local_events()
        "This release of Synapse may delete local users' messages when it purges history, though it is told not to",
        "Upgrade Synapse to 1.157 or later.";
    Waiting scheduler_locked()
        "Another transaction, such as a backup's, has a lock on scheduled_tasks, so no purge was requested",
        "The next run tries again.";
    Waiting purge_in_transaction(task)
        "prune_now() cannot purge, because it cannot commit the request to Synapse",
        "Run CALL prune_all('{{{task}, reclaim}}'). It cannot be undone.";
    Waiting scheduler_absent()
        "Synapse's task scheduler has not checked for new tasks, so no purge was requested",
        "Start Synapse and the worker that runs its background tasks. \
         If they are running, see that track_activities is on, and that scheduled_tasks has under 5 active rows.";
    Waiting purge_not_started(room)
        "Synapse is not running the purge of {room}, so the request was withdrawn",
        "The next run tries again. If this repeats, look for errors of the task scheduler in Synapse's log.";
    Waiting room_in_use(room)
        "Synapse is using room {room}, so it was not purged",
        "The next run tries again.";
    Failed purge_failed(room, error)
        "Synapse failed to purge room {room}: {error}",
        "See Synapse's log. It is tried again after a day, or when you give it as room; \
         to keep it, add it to synapse_prune.exempt_rooms.";
    Failed room_harmed(room, fault)
        "After its history was purged, something was wrong with room {room}: {fault}. So no more is purged in any room",
        "See whether the room takes messages, and report this as a bug. To go on, add it to synapse_prune.exempt_rooms.";
}
