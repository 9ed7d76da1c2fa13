//! Reasons of the task `publications`, and of the calls on shapes.

reasons! {
    Refused not_managed(publication, literal)
        "publication {publication} is not managed",
        "To have it managed, its owner can run SELECT prune_publication_manage({literal}).";
    Refused publishes_all_tables(publication)
        "publication {publication} covers all tables, all sequences or a whole schema, so none can be left out",
        "Use a publication that names its tables, or an empty one.";
    Refused not_publishable(table)
        "{table} cannot be published",
        "Views, and system, foreign, temporary and unlogged tables, send no changes.";
    Refused no_replica_identity(table)
        "{table} has no replica identity, so publishing it makes UPDATE and DELETE on it fail",
        "Give it a primary key, or run ALTER TABLE {table} REPLICA IDENTITY FULL.";
    Refused generated_identity(table, column)
        "the replica identity of {table} has the unpublished generated column {column}, so publishing it makes \
         UPDATE and DELETE on it fail",
        "Use an identity without it or, if it is stored, set publish_generated_columns = stored.";
    Refused generated_column(column, shape)
        "column {column} of shape \"{shape}\" is generated, and is not sent",
        "Leave it out. From PostgreSQL 18, publish_generated_columns = stored sends stored ones.";
    Refused partition_via_root(table)
        "{table} is a partition, and this publication has publish_via_partition_root",
        "Add the shape for the top-level partitioned table: changes are sent with that table's name and filter.";
    Refused owners_differ(publisher, owner, table)
        "{publisher}, who owns the publication, lacks the rights of {owner}, who owns {table}",
        "Publish it in a publication that belongs to {owner}.";
    Refused untrusted_shapes(table, role)
        "shapes of {table} were written by {role}, who lacks the publication owner's rights",
        "Replace them with prune_shapes_sync(), or remove them.";

    Waiting lingering(tables)
        "{tables} will be narrowed or unpublished after synapse_prune.publication_linger",
        "";
    Waiting restored_publication(publication)
        "The restored or renamed publication {publication} is left alone for synapse_prune.publication_linger",
        "";
    Waiting published_table_busy(table, publication)
        "Skipped {table} in {publication}: in use by another transaction",
        "";
}
