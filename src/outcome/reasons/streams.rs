//! Reasons of the stream tasks, and of `leftovers`.

reasons! {
    Waiting held(hold, stream, position, until)
        "The hold \"{hold}\" keeps the rows of {stream} after {position} until {until}",
        "";
    Waiting slow_consumer(consumer, state)
        "The consumer \"{consumer}\" {state}",
        "See prune_consumers.";
    Waiting undated_rows(row, retention)
        "{row}, so it is kept for {retention} after synapse_prune first saw it",
        "";
    Waiting row_beyond_sequence(row, sequence)
        "{row}, and {sequence} has not reached it",
        "Synapse corrects that when it starts.";
    Waiting leftovers_in_use(table)
        "A room or a device came back while its old rows were being removed from {table}, so they were kept",
        "The next run goes on from here.";
    Failed rows_changed(table)
        "Rows of {table} changed while they were being removed, so the change was undone",
        "If this happens again, look for a trigger or a rule on the table.";
}
