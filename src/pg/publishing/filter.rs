//! Parses a filter as one expression over one table, and writes it out again in a form that has one meaning.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, NodeTag};

use super::owned;
use super::safety::{self, items};
use crate::pg::report::{Code, fail};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Oid, guc, hooks, server};

/// Parse trees are freed after this many filters.
const FILTERS_AT_ONCE: usize = 256;
/// Constants can grow when they are worked out, as with `repeat()`.
const MAX_CANONICAL_BYTES: usize = 32 << 10;

/// All that decides how a constant of a publishable type, or a name, is written and read.
const CANONICAL: [(&CStr, &CStr); 9] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"DateStyle", c"ISO, YMD"),
    (c"IntervalStyle", c"postgres"),
    (c"TimeZone", c"UTC"),
    (c"extra_float_digits", c"1"),
    (c"bytea_output", c"hex"),
    (c"array_nulls", c"on"),
    (c"standard_conforming_strings", c"on"),
    (c"quote_all_identifiers", c"off"),
];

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
    guc::with_settings(CANONICAL, work)
}

/// Reads the texts as the current role, with the current settings. Reading a constant can run a domain's checks, so
/// the role must have no more rights than whoever wrote them. `Err` gives the place of the first invalid one.
pub fn inspect_filters(table: Oid, texts: &[&str]) -> Result<Vec<Filter>, (usize, Caught)> {
    let (mut filters, place) = (Vec::with_capacity(texts.len()), Cell::new(0));
    for chunk in texts.chunks(FILTERS_AT_ONCE) {
        let first = filters.len();
        // SAFETY: each tree comes from the parser, and lives until the scratch memory ends.
        let inspect = || unsafe {
            let relation = pg_sys::relation_open(table, pg_sys::AccessShareLock as _);
            let state = parse_state(relation);
            let judge_one = |(at, text): (usize, &&str)| {
                server::check_for_interrupts();
                place.set(first + at);
                judge(analyse(state, parse(text)))
            };
            let judged: Vec<_> = chunk.iter().enumerate().map(judge_one).collect();
            let context = pg_sys::deparse_context_for(c"t".as_ptr(), table);
            in_canonical_form(|| filters.extend(judged.into_iter().map(|judged| write(judged, context))));
            pg_sys::relation_close(relation, pg_sys::AccessShareLock as _);
        };
        transaction::catching(|| in_scratch_memory(inspect)).map_err(|error| (place.get(), error))?;
    }
    Ok(filters)
}

/// `tree` must be a `pg_publication_rel.prqual` of this table. A filter that we would not publish comes as one term.
pub fn inspect_published_filter(table: Oid, tree: &str) -> Filter {
    let tree = CString::new(tree).expect("a text holds no NUL");
    // SAFETY: only the server writes that column, and it holds an expression over the table.
    let inspect = |simplify: bool| unsafe {
        let expression = pg_sys::stringToNode(tree.as_ptr()).cast();
        let context = pg_sys::deparse_context_for(c"t".as_ptr(), table);
        let judged = match simplify {
            true => judge(expression),
            false => Judged { columns: columns_of(expression), expression: Ok(expression) },
        };
        in_canonical_form(|| write(judged, context))
    };
    let simplified = transaction::catching(|| in_scratch_memory(|| inspect(true)));
    simplified.ok().filter(|filter| filter.hazard.is_none()).unwrap_or_else(|| {
        let filter = in_scratch_memory(|| inspect(false));
        // One that is too long to write out is still a filter: assume that it passes nothing.
        Filter { terms: filter.terms.or(Some(BTreeSet::new())), ..filter }
    })
}

/// Frees what `work` allocates in the server.
fn in_scratch_memory<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: after an error, the new context goes with its parent.
    unsafe {
        let outer = pg_sys::CurrentMemoryContext;
        let scratch = pg_sys::AllocSetContextCreateInternal(outer, c"filters".as_ptr(), 0, 8 << 10, 1 << 20);
        pg_sys::CurrentMemoryContext = scratch;
        let result = work();
        pg_sys::CurrentMemoryContext = outer;
        pg_sys::MemoryContextDelete(scratch);
        result
    }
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

fn parse(text: &str) -> *mut Node {
    let text = CString::new(text).expect("a text holds no NUL");
    // SAFETY: this mode gives one SelectStmt, whose targets are ResTargets, or raises an error. The text is copied.
    unsafe {
        let statements = pg_sys::raw_parser(text.as_ptr(), pg_sys::RawParseMode::RAW_PARSE_PLPGSQL_EXPR);
        let select = &*(*items(statements)[0].cast::<pg_sys::RawStmt>()).stmt.cast::<pg_sys::SelectStmt>();
        let lists = [select.distinctClause, select.fromClause, select.groupClause, select.windowClause];
        let has_clauses = lists.iter().chain(&[select.sortClause, select.lockingClause]).any(|list| !list.is_null())
            || [select.whereClause, select.havingClause, select.limitCount, select.limitOffset] != [null_mut(); 4];
        let target = match items(select.targetList)[..] {
            [target] if !has_clauses => Some(&*target.cast::<pg_sys::ResTarget>()),
            _ => None,
        };
        let Some(target) = target.filter(|target| target.name.is_null()) else {
            fail(Code::ERRCODE_SYNTAX_ERROR, "it is not one expression", "Give only what would follow WHERE.");
        };
        if safety::has_subquery(target.val) {
            let hint = "A filter can use only the columns of its own table.";
            fail(Code::ERRCODE_FEATURE_NOT_SUPPORTED, "it has a subquery", hint);
        }
        target.val
    }
}

/// # Safety
/// `raw` must come from [`parse`], and `state` from [`parse_state`].
unsafe fn analyse(state: *mut pg_sys::ParseState, raw: *mut Node) -> *mut Node {
    // SAFETY: as a WHERE clause is analysed.
    unsafe {
        let expression = pg_sys::transformExpr(state, raw, pg_sys::ParseExprKind::EXPR_KIND_WHERE);
        let expression = pg_sys::coerce_to_boolean(state, expression, c"WHERE".as_ptr());
        pg_sys::assign_expr_collations(state, expression);
        expression
    }
}

struct Judged {
    columns: BTreeSet<i16>,
    expression: Result<*mut Node, &'static str>,
}

/// Works out the constant parts, so that `n > 1 + 2` is a comparison with a constant and equal filters read alike.
///
/// # Safety
/// `expression` must be analysed.
unsafe fn judge(expression: *mut Node) -> Judged {
    // SAFETY: the caller's promise. Only built-in immutable functions are left to be run.
    unsafe {
        let simple = safety::check_calls(expression).map(|()| pg_sys::eval_const_expressions(null_mut(), expression));
        let check = |simple| if hooks::guard("filter_safety") { safety::check_form(simple, 0) } else { Ok(()) };
        Judged { columns: columns_of(expression), expression: simple.and_then(|node| check(node).map(|()| node)) }
    }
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
unsafe fn write(Judged { columns, expression }: Judged, context: *mut pg_sys::List) -> Filter {
    // SAFETY: each node is cast to the type that its tag names.
    let terms = expression.map(|node| unsafe {
        let alternatives = match (*node).type_ {
            NodeTag::T_Const => {
                let constant = &*node.cast::<pg_sys::Const>();
                return (constant.constisnull || constant.constvalue.value() == 0).then(BTreeSet::new);
            }
            NodeTag::T_BoolExpr if (*node.cast::<pg_sys::BoolExpr>()).boolop == pg_sys::BoolExprType::OR_EXPR => {
                items((*node.cast::<pg_sys::BoolExpr>()).args)
            }
            _ => vec![node],
        };
        let text = |term| owned(pg_sys::deparse_expression(term, context, false, false));
        Some(alternatives.into_iter().map(text).collect::<BTreeSet<_>>())
    });
    match terms {
        Ok(terms) if terms.iter().flatten().all(|term| term.len() <= MAX_CANONICAL_BYTES) => {
            Filter { columns, terms, hazard: None }
        }
        Ok(_) => Filter { columns, terms: None, hazard: Some("is too long once its constants are worked out") },
        Err(hazard) => Filter { columns, terms: None, hazard: Some(hazard) },
    }
}
