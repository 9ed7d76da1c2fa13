//! The statements on the table of shapes. Its rows may come from a dump, so nothing read here is trusted.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::publication::Publication;
use super::shape::Shape;
use super::subset::{Selection, Subset};
use crate::pg::{Oid, Sql, Timestamp};

const ROWS_AT_ONCE: usize = 5000;

/// A statement on the shapes of publication `$1` and table `$2` that have not expired.
macro_rules! on_live_shapes {
    ($before:expr, $after:expr) => {
        concat!(
            $before,
            " FROM synapse_prune.shapes WHERE publication = $1 AND relation = $2
              AND (expires_at IS NULL OR expires_at > statement_timestamp()) ",
            $after
        )
    };
}

/// Writes nothing if the shape is there as it is.
pub fn put(publication: i64, shape: &Shape) {
    let (request, list) = (shape.request, |names: &Selection| names.clone().map(Vec::from_iter));
    Sql::as_extension_owner().execute(
        "INSERT INTO synapse_prune.shapes AS old VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
         ON CONFLICT (publication, shape_id) DO UPDATE
         SET relation = $3, table_name = $4, columns = $5, filter = $6, terms = $7, hazard = $8, expires_at = $9,
             restored_by = NULL
         WHERE NOT record_image_eq(old, excluded)",
        &[
            &publication,
            &request.id,
            &request.table,
            &shape.table_name,
            &list(&shape.subset.columns),
            &request.filter,
            &list(&shape.subset.terms),
            &shape.hazard,
            &request.expires_at,
        ],
    );
}

pub fn remove(publication: i64, id: &str) -> bool {
    let delete = "DELETE FROM synapse_prune.shapes WHERE publication = $1 AND shape_id = $2";
    Sql::as_extension_owner().execute(delete, &[&publication, &id]) > 0
}

#[derive(Default)]
pub struct Replaced {
    pub added: i64,
    pub removed: i64,
    /// Tables with a live shape that stays.
    pub still_read: FxHashSet<Oid>,
}

/// Writes only the difference. It is worked out here, since a join with arrays can get a quadratic plan.
/// The caller holds the registry exclusively.
pub fn replace_all(publication: i64, shapes: &[Shape]) -> Replaced {
    type Names = Option<Vec<Option<String>>>;
    type Row = (String, Option<Oid>, Names, Option<String>, Names, Option<Timestamp>, bool);
    let (sql, now, mut replaced) = (Sql::as_extension_owner(), Timestamp::now(), Replaced::default());
    let indexes: FxHashMap<_, _> = shapes.iter().enumerate().map(|(index, shape)| (shape.request.id, index)).collect();
    let (mut is_stored, mut after) = (vec![false; shapes.len()], None::<String>);
    replaced.added = shapes.len() as i64;
    loop {
        let rows: Vec<Row> = sql.rows(
            "SELECT shape_id, relation::oid, columns, filter, terms, expires_at, restored_by IS NULL
             FROM synapse_prune.shapes WHERE publication = $1 AND shape_id >= coalesce($2, '')
              AND shape_id IS DISTINCT FROM $2 ORDER BY shape_id LIMIT $3",
            &[&publication, &after, &(ROWS_AT_ONCE as i64)],
        );
        let Some(last) = rows.last() else { break };
        after = Some(last.0.clone());
        let mut stale = Vec::new();
        for (id, table, columns, filter, terms, expires_at, is_from_call) in rows {
            let Some(&index) = indexes.get(id.as_str()) else {
                replaced.removed += 1;
                stale.push(id);
                continue;
            };
            replaced.added -= 1;
            let (Shape { request, subset, .. }, set) = (&shapes[index], |names: Names| names.map(without_nulls));
            let is_same = (table, filter.as_deref()) == (Some(request.table), request.filter)
                && *subset == Subset { columns: set(columns), terms: set(terms) };
            if is_same && expires_at.is_none_or(|at| at > now) {
                replaced.still_read.insert(request.table);
            }
            is_stored[index] = is_same && is_from_call && expires_at == request.expires_at;
            stale.extend((!is_stored[index]).then_some(id));
        }
        let delete = "DELETE FROM synapse_prune.shapes WHERE publication = $1 AND shape_id = ANY ($2)";
        sql.execute(delete, &[&publication, &stale]);
    }
    let new: Vec<_> = shapes.iter().zip(is_stored).filter(|(_, is_stored)| !is_stored).map(|pair| pair.0).collect();
    new.chunks(ROWS_AT_ONCE).for_each(|chunk| insert(publication, chunk));
    replaced
}

fn insert(publication: i64, shapes: &[&Shape]) {
    fn each<'a, T>(shapes: &[&'a Shape<'a>], field: impl Fn(&'a Shape<'a>) -> T) -> Vec<T> {
        shapes.iter().map(|shape| field(shape)).collect()
    }
    Sql::as_extension_owner().execute(
        "INSERT INTO synapse_prune.shapes
         SELECT $1, unnest($2), unnest($3), unnest($4), unnest($5)::text[], unnest($6), unnest($7)::text[], unnest($8),
                unnest($9)",
        &[
            &publication,
            &each(shapes, |shape| shape.request.id),
            &each(shapes, |shape| shape.request.table),
            &each(shapes, |shape| shape.table_name),
            &each(shapes, |shape| shape.subset.columns.as_ref().map(array_literal)),
            &each(shapes, |shape| shape.request.filter),
            &each(shapes, |shape| shape.subset.terms.as_ref().map(array_literal)),
            &each(shapes, |shape| shape.hazard),
            &each(shapes, |shape| shape.request.expires_at),
        ],
    );
}

/// SQL has no array of arrays of differing lengths to bind.
fn array_literal(items: &BTreeSet<String>) -> String {
    let quoted: Vec<_> =
        items.iter().map(|item| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""))).collect();
    format!("{{{}}}", quoted.join(","))
}

fn without_nulls(items: Vec<Option<String>>) -> BTreeSet<String> {
    items.into_iter().flatten().collect()
}

pub fn has_shapes(publication: i64, table: Oid) -> bool {
    Sql::as_extension_owner().one(on_live_shapes!("SELECT EXISTS (SELECT", ")"), &[&publication, &table])
}

pub fn count(publication: i64, table: Oid) -> i64 {
    Sql::as_extension_owner().one(on_live_shapes!("SELECT count(*)", ""), &[&publication, &table])
}

/// A role that wrote shapes of this table directly into `synapse_prune.shapes`, without the right to add them.
pub fn untrusted_role(publication: &Publication, table: Oid) -> Option<String> {
    let query = on_live_shapes!("SELECT DISTINCT restored_by", "AND restored_by IS NOT NULL");
    Sql::as_extension_owner()
        .rows::<String>(query, &[&publication.id, &table])
        .into_iter()
        .find(|role| !publication.trusts(role))
}

/// The union of a table's shapes, as far as these options make use of it, and why a filter is left out.
pub fn union_of_shapes(id: i64, table: Oid, narrow_columns: bool, max_filters: usize) -> (Subset, Option<String>) {
    let sql = Sql::as_extension_owner();
    // One more than the limit is enough to tell that it is passed.
    let union = |wants_all, distinct, limit: usize| -> Selection {
        (!sql.one::<bool>(wants_all, &[&id, &table]))
            .then(|| without_nulls(sql.rows(distinct, &[&id, &table, &(limit as i64 + 1)])))
    };
    let columns = || {
        let distinct = on_live_shapes!("SELECT DISTINCT unnest(columns)", "LIMIT $3");
        union(on_live_shapes!("SELECT EXISTS (SELECT", "AND columns IS NULL)"), distinct, super::shape::MAX_COLUMNS)
    };
    let terms = || {
        let distinct = on_live_shapes!("SELECT DISTINCT unnest(terms)", "LIMIT $3");
        union(on_live_shapes!("SELECT EXISTS (SELECT", "AND terms IS NULL)"), distinct, max_filters)
    };
    let has_filters = max_filters > 0;
    let subset = Subset { columns: narrow_columns.then(columns).flatten(), terms: has_filters.then(terms).flatten() };
    let hazard = on_live_shapes!(
        "SELECT format('the filter of shape \"%s\" %s', left(shape_id, 255), left(hazard, 255))",
        "AND hazard IS NOT NULL LIMIT 1"
    );
    let hazard = if has_filters && subset.terms.is_none() { sql.optional(hazard, &[&id, &table]) } else { None };
    (subset, hazard)
}

/// Every table that is in the publication, or has a shape or a history, in the order of OIDs.
pub fn tables(publication: &Publication) -> Vec<Oid> {
    Sql::as_extension_owner().rows(
        "WITH RECURSIVE shaped (relation) AS (
             SELECT 0::oid
             UNION ALL
             SELECT (SELECT s.relation::oid FROM synapse_prune.shapes s
                     WHERE publication = $1 AND s.relation > shaped.relation ORDER BY s.relation LIMIT 1)
             FROM shaped WHERE relation IS NOT NULL)
         SELECT relation FROM shaped WHERE relation > 0
         UNION SELECT prrelid FROM pg_publication_rel WHERE prpubid = $2
         UNION SELECT relation FROM synapse_prune.lingering_tables WHERE publication = $1
         UNION SELECT relation FROM synapse_prune.publication_gaps WHERE publication = $1
         ORDER BY 1",
        &[&publication.id, &publication.oid],
    )
}

/// The number of shapes for each name of a table that is gone.
pub fn lost(publication: i64) -> Vec<(String, i64)> {
    Sql::as_extension_owner().planned_freely().rows(
        "SELECT table_name, count(*) FROM synapse_prune.shapes
         WHERE publication = $1 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = relation) GROUP BY 1 ORDER BY 1",
        &[&publication],
    )
}

/// So that a later table with the same OID is not taken for theirs.
pub fn mark_lost(publication: i64, table: Oid) {
    let update = "UPDATE synapse_prune.shapes SET relation = NULL WHERE publication = $1 AND relation = $2";
    Sql::as_extension_owner().execute(update, &[&publication, &table]);
}

pub fn count_expired(publication: i64) -> i64 {
    Sql::as_extension_owner().one(
        "SELECT count(*) FROM synapse_prune.shapes WHERE publication = $1 AND expires_at <= statement_timestamp()",
        &[&publication],
    )
}

/// Skips a shape that is being renewed.
pub fn remove_expired(publication: i64, limit: i64) -> i64 {
    Sql::as_extension_owner().execute(
        "DELETE FROM synapse_prune.shapes WHERE publication = $1 AND shape_id = ANY (ARRAY(
             SELECT shape_id FROM synapse_prune.shapes WHERE publication = $1 AND expires_at <= statement_timestamp()
             ORDER BY expires_at LIMIT $2 FOR UPDATE SKIP LOCKED))",
        &[&publication, &limit],
    )
}

/// Deletes all that we know of a publication. Returns the number of its shapes.
pub fn forget(publication: i64) -> i64 {
    Sql::as_extension_owner().execute(
        "WITH managed AS (DELETE FROM synapse_prune.publications WHERE id = $1),
              oids AS (DELETE FROM synapse_prune.publication_oids WHERE publication = $1),
              lingering AS (DELETE FROM synapse_prune.lingering_tables WHERE publication = $1),
              gaps AS (DELETE FROM synapse_prune.publication_gaps WHERE publication = $1)
         DELETE FROM synapse_prune.shapes WHERE publication = $1",
        &[&publication],
    )
}
