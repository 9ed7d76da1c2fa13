//! Parses a filter as one expression over one table, and writes it out again in a form that has one meaning.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, NodeTag};

use super::folding::{self, MAX_CONSTANT_BYTES, TOO_LONG};
use super::safety::{self, TOO_DEEP};
use super::tree::{self, items};
use super::{SERVER_MAJOR, owned, syntax};
use crate::pg::transaction::{self, Caught, in_scratch_memory};
use crate::pg::{Oid, Sql, defaults, guc, hooks, server};

/// Parse trees are freed after this many filters, or sooner if they take this much memory.
const FILTERS_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 8 << 20;
/// Of one alternative.
const MAX_CANONICAL_BYTES: usize = 32 << 10;
/// A publication's filter joins those of up to 256 shapes.
const MAX_PUBLISHED_CONSTANT_BYTES: usize = 256 * MAX_CONSTANT_BYTES;

/// With [`defaults::of_syntax`], all that decides how a constant of a publishable type, or a name, is written and read.
const CANONICAL: [(&CStr, &CStr); 3] =
    [(c"search_path", c"pg_catalog, pg_temp"), (c"DateStyle", c"ISO, YMD"), (c"TimeZone", c"UTC")];

/// A valid filter.
#[derive(Clone)]
pub struct Filter {
    /// The numbers of the columns that it reads. Zero is the whole row.
    pub columns: BTreeSet<i16>,
    /// The alternatives that it ORs, in canonical form; `None` if it passes every row.
    pub terms: Option<BTreeSet<String>>,
    /// Why it must not be published, as the end of a sentence about it. Then `terms` is `None`.
    pub hazard: Option<&'static str>,
}

/// Runs `work` with the settings under which the terms of a [`Filter`] are written and read.
pub fn in_canonical_form<T>(work: impl FnOnce() -> T) -> T {
    guc::with_settings(defaults::of_syntax().into_iter().chain(CANONICAL), work)
}

/// Reads the texts as the current role, with the current settings. Reading a constant can run a domain's checks, so
/// the role must have no more rights than whoever wrote them. `Err` gives the position of the first invalid one.
pub fn inspect_filters(table: Oid, texts: &[&str]) -> Result<Vec<Filter>, (usize, Caught)> {
    let mut filters = Vec::with_capacity(texts.len());
    while filters.len() < texts.len() {
        let done = filters.len();
        let current = Cell::new(0);
        match in_scratch_memory(|| transaction::catching(|| inspect_some(table, &texts[done..], &current))) {
            Ok(some) => filters.extend(some),
            Err(error) => return Err((done + current.get(), error)),
        }
    }
    Ok(filters)
}

/// Inspects the first of the texts, and as many more as fit in memory at once. `current` is the one being read.
fn inspect_some(table: Oid, texts: &[&str], current: &Cell<usize>) -> Vec<Filter> {
    // SAFETY: each tree comes from the parser, and lives as long as the current memory context.
    unsafe {
        let relation = pg_sys::relation_open(table, pg_sys::AccessShareLock as _);
        let state = parse_state(relation);
        let mut analysed = Vec::new();
        for (at, text) in texts.iter().take(FILTERS_AT_ONCE).enumerate() {
            server::check_for_interrupts();
            current.set(at);
            let expression = analyse(state, syntax::parse(text));
            analysed.push(Analysed {
                columns: columns_of(expression),
                expression: simplify(expression, MAX_CONSTANT_BYTES),
            });
            if pg_sys::MemoryContextMemAllocated(pg_sys::CurrentMemoryContext, true) > BYTES_AT_ONCE {
                break;
            }
        }
        let context = pg_sys::deparse_context_for(c"t".as_ptr(), table);
        let filters = in_canonical_form(|| analysed.into_iter().map(|analysed| write(analysed, context)).collect());
        pg_sys::relation_close(relation, pg_sys::AccessShareLock as _);
        filters
    }
}

/// A `pg_publication_rel.prqual`. The server trusts the text of a node tree, so only [`membership`] makes these.
pub struct PublishedFilter {
    table: Oid,
    tree: String,
}

/// The column list and the row filter with which a table is in a publication. `None` if it is not in it.
pub fn membership(table: Oid, publication: Oid) -> Option<(Option<Vec<i16>>, Option<PublishedFilter>)> {
    let query = match SERVER_MAJOR {
        14 => "SELECT NULL::int2[], NULL::text FROM pg_publication_rel WHERE prrelid = $1 AND prpubid = $2",
        _ => "SELECT prattrs::int2[], prqual::text FROM pg_publication_rel WHERE prrelid = $1 AND prpubid = $2",
    };
    let (columns, tree): (_, Option<String>) = Sql::as_extension_owner().optional(query, &[&table, &publication])?;
    Some((columns, tree.map(|tree| PublishedFilter { table, tree })))
}

/// A filter that we would not publish comes as one term.
pub fn inspect_published_filter(PublishedFilter { table, tree }: PublishedFilter) -> Filter {
    let tree = CString::new(tree).expect("a text holds no NUL");
    // SAFETY: only the server writes that column, and it holds an expression over the table.
    let inspect = |prepare: unsafe fn(*mut Node, usize) -> Publishable| unsafe {
        let expression = pg_sys::stringToNode(tree.as_ptr()).cast();
        let analysed =
            Analysed { columns: columns_of(expression), expression: prepare(expression, MAX_PUBLISHED_CONSTANT_BYTES) };
        let context = pg_sys::deparse_context_for(c"t".as_ptr(), table);
        in_canonical_form(|| write(analysed, context))
    };
    if let Ok(simplified) = in_scratch_memory(|| transaction::catching(|| inspect(simplify)))
        && simplified.hazard.is_none()
    {
        return simplified;
    }
    let filter = in_scratch_memory(|| inspect(unsimplified));
    // One that is too long to write out is still a filter: assume that it passes nothing.
    Filter { terms: filter.terms.or(Some(BTreeSet::new())), ..filter }
}

/// # Safety
/// `relation` must stay open while the result is used.
unsafe fn parse_state(relation: pg_sys::Relation) -> *mut pg_sys::ParseState {
    // SAFETY: as CREATE PUBLICATION does it.
    unsafe {
        let state = pg_sys::make_parsestate(null_mut());
        let lock = pg_sys::AccessShareLock as _;
        let item = pg_sys::addRangeTableEntryForRelation(state, relation, lock, null_mut(), false, false);
        pg_sys::addNSItemToQuery(state, item, false, true, true);
        state
    }
}

/// # Safety
/// `raw` must come from [`syntax::parse`], and `state` from [`parse_state`].
unsafe fn analyse(state: *mut pg_sys::ParseState, raw: *mut Node) -> *mut Node {
    // SAFETY: as a WHERE clause is analysed.
    unsafe {
        let expression = pg_sys::transformExpr(state, raw, pg_sys::ParseExprKind::EXPR_KIND_WHERE);
        let expression = pg_sys::coerce_to_boolean(state, expression, c"WHERE".as_ptr());
        pg_sys::assign_expr_collations(state, expression);
        expression
    }
}

/// An expression to write out, or the hazard that forbids it.
type Publishable = Result<*mut Node, &'static str>;

struct Analysed {
    columns: BTreeSet<i16>,
    expression: Publishable,
}

/// Evaluates the constant parts, so that `n > 1 + 2` is a comparison with a constant and equal filters read alike.
///
/// # Safety
/// `expression` must be analysed.
unsafe fn simplify(expression: *mut Node, max_constant_bytes: usize) -> Publishable {
    // SAFETY: the caller's promise. Only built-in immutable functions are left to be run.
    unsafe {
        let nodes = tree::nodes(expression).ok_or(TOO_DEEP)?;
        folding::check(expression, &nodes, max_constant_bytes)?;
        let simple = pg_sys::eval_const_expressions(null_mut(), expression);
        if hooks::guard("filter_safety") {
            safety::check_form(simple, 0)?;
        }
        Ok(simple)
    }
}

/// # Safety
/// `expression` must be analysed.
unsafe fn unsimplified(expression: *mut Node, max_constant_bytes: usize) -> Publishable {
    // SAFETY: the caller's promise.
    unsafe {
        let nodes = tree::nodes(expression).ok_or(TOO_DEEP)?;
        folding::constant_bytes(&nodes, max_constant_bytes).ok_or(TOO_LONG)?;
    }
    Ok(expression)
}

/// # Safety
/// `expression` must be analysed, over one table.
unsafe fn columns_of(expression: *mut Node) -> BTreeSet<i16> {
    let mut set = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::pull_varattnos(expression, 1, &mut set);
        super::relation::column_numbers(set).collect()
    }
}

/// # Safety
/// `context` must be that of the expression's table.
unsafe fn write(Analysed { columns, expression }: Analysed, context: *mut pg_sys::List) -> Filter {
    // SAFETY: the caller's promise.
    match expression.and_then(|expression| unsafe { terms(expression, context) }) {
        Ok(terms) => Filter { columns, terms, hazard: None },
        Err(hazard) => Filter { columns, terms: None, hazard: Some(hazard) },
    }
}

/// # Safety
/// `expression` must be analysed, and `context` be that of its table.
unsafe fn terms(expression: *mut Node, context: *mut pg_sys::List) -> Result<Option<BTreeSet<String>>, &'static str> {
    // SAFETY: each node is cast to the type that its tag names.
    unsafe {
        let alternatives = match (*expression).type_ {
            NodeTag::T_Const => {
                let constant = &*expression.cast::<pg_sys::Const>();
                let passes_every_row = !constant.constisnull && constant.constvalue.value() != 0;
                return Ok(if passes_every_row { None } else { Some(BTreeSet::new()) });
            }
            NodeTag::T_BoolExpr if (*expression.cast::<pg_sys::BoolExpr>()).boolop == pg_sys::BoolExprType::OR_EXPR => {
                items((*expression.cast::<pg_sys::BoolExpr>()).args)
            }
            _ => vec![expression],
        };
        let mut terms = BTreeSet::new();
        for alternative in alternatives {
            let term = owned(pg_sys::deparse_expression(alternative, context, false, false));
            if term.len() > MAX_CANONICAL_BYTES {
                return Err(TOO_LONG);
            }
            terms.insert(term);
        }
        Ok(Some(terms))
    }
}
