//! Parses a filter, and admits only the kinds of node that we know, in a tree of bounded depth and size.
//!
//! The grammar accepts more than the server's analysis expects in a condition: a bare `*` crashes it. So nothing of the
//! server's sees the tree before this check.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, A_Expr_Kind, Node, NodeTag};

use super::tree::items;
use crate::pg::hooks;
use crate::pg::report::{Code, fail};

const MAX_DEPTH: usize = 100;
/// Of the tree after analysis, which repeats operands of BETWEEN and IN: nested, these grow exponentially.
const MAX_NODES: usize = 20_000;
/// A long constant counts as one more node for each so many bytes.
const BYTES_PER_NODE: usize = 128;

/// A node, and how many times analysis may repeat it for each copy of its parent.
type Operand = (*mut Node, usize);

/// Returns a raw parse tree that is fit for analysis, or raises an error.
pub fn parse(text: &str) -> *mut Node {
    let text = CString::new(text).expect("a text holds no NUL");
    // SAFETY: this mode gives one SelectStmt, or raises an error. The text is copied.
    unsafe {
        let statements = pg_sys::raw_parser(text.as_ptr(), pg_sys::RawParseMode::RAW_PARSE_PLPGSQL_EXPR);
        let statement = &*items(statements)[0].cast::<pg_sys::RawStmt>();
        let Some(expression) = sole_expression(&*statement.stmt.cast()) else {
            fail(Code::ERRCODE_SYNTAX_ERROR, "it is not one expression", "Give only what would follow WHERE.");
        };
        if hooks::guard("filter_syntax") {
            check(expression);
        }
        expression
    }
}

/// # Safety
/// `select` must come from the parser.
unsafe fn sole_expression(select: &pg_sys::SelectStmt) -> Option<*mut Node> {
    let lists = [
        select.distinctClause,
        select.fromClause,
        select.groupClause,
        select.windowClause,
        select.sortClause,
        select.lockingClause,
    ];
    let clauses = [select.whereClause, select.havingClause, select.limitCount, select.limitOffset];
    if lists.iter().any(|list| !list.is_null()) || clauses.iter().any(|clause| !clause.is_null()) {
        return None;
    }
    // SAFETY: the targets are ResTargets.
    unsafe {
        let [target] = items(select.targetList)[..] else { return None };
        let target = &*target.cast::<pg_sys::ResTarget>();
        target.name.is_null().then_some(target.val)
    }
}

/// # Safety
/// `expression` must come from the parser.
unsafe fn check(expression: *mut Node) {
    let mut size = 0;
    let mut pending = vec![(expression, 1, 1)];
    while let Some((node, depth, copies)) = pending.pop() {
        if depth > MAX_DEPTH {
            too_complex(format!("it is nested more than {MAX_DEPTH} levels deep"));
        }
        // SAFETY: the node is part of the tree.
        let (weight, operands) = unsafe { (weight(node, copies), operands(node)) };
        size += weight * copies;
        if size > MAX_NODES {
            too_complex(format!("it has more than {MAX_NODES} parts once BETWEEN and IN are written out"));
        }
        for (operand, repeats) in operands {
            if !operand.is_null() {
                pending.push((operand, depth + 1, copies * repeats));
            }
        }
    }
}

/// # Safety
/// `node` must come from the parser.
unsafe fn weight(node: *mut Node, copies: usize) -> usize {
    // SAFETY: a constant has no children. Its layout differs between major versions, so the server measures it.
    unsafe {
        if copies == 1 || (*node).type_ != NodeTag::T_A_Const {
            return 1;
        }
        1 + CStr::from_ptr(pg_sys::nodeToString(node.cast())).count_bytes() / BYTES_PER_NODE
    }
}

/// The children of a node, of which some may be NULL. Raises an error for a kind that is not listed here.
///
/// # Safety
/// `node` must come from the parser.
unsafe fn operands(node: *mut Node) -> Vec<Operand> {
    use pg_sys::*;

    // SAFETY: each node is cast to the type that its tag names.
    let children = unsafe {
        match (*node).type_ {
            NodeTag::T_A_Expr => return operands_of_operator(&*node.cast()),
            NodeTag::T_A_Const | NodeTag::T_String | NodeTag::T_ParamRef | NodeTag::T_SQLValueFunction => Vec::new(),
            NodeTag::T_ColumnRef => items((*node.cast::<ColumnRef>()).fields),
            NodeTag::T_BoolExpr => items((*node.cast::<BoolExpr>()).args),
            NodeTag::T_NullTest => vec![(*node.cast::<NullTest>()).arg.cast()],
            NodeTag::T_BooleanTest => vec![(*node.cast::<BooleanTest>()).arg.cast()],
            NodeTag::T_CollateClause => vec![(*node.cast::<CollateClause>()).arg],
            NodeTag::T_NamedArgExpr => vec![(*node.cast::<NamedArgExpr>()).arg.cast()],
            NodeTag::T_A_ArrayExpr => items((*node.cast::<A_ArrayExpr>()).elements),
            NodeTag::T_RowExpr => items((*node.cast::<RowExpr>()).args),
            NodeTag::T_CoalesceExpr => items((*node.cast::<CoalesceExpr>()).args),
            NodeTag::T_MinMaxExpr => items((*node.cast::<MinMaxExpr>()).args),
            #[cfg(not(any(feature = "pg14", feature = "pg15")))]
            NodeTag::T_JsonIsPredicate => vec![(*node.cast::<JsonIsPredicate>()).expr],
            NodeTag::T_TypeCast => {
                let cast = &*node.cast::<TypeCast>();
                [vec![cast.arg], items((*cast.typeName).typmods)].concat()
            }
            NodeTag::T_CaseExpr => {
                let case = &*node.cast::<CaseExpr>();
                [vec![case.arg.cast(), case.defresult.cast()], items(case.args)].concat()
            }
            NodeTag::T_CaseWhen => {
                let when = &*node.cast::<CaseWhen>();
                vec![when.expr.cast(), when.result.cast()]
            }
            NodeTag::T_A_Indirection => {
                let indirection = &*node.cast::<A_Indirection>();
                [vec![indirection.arg], items(indirection.indirection)].concat()
            }
            NodeTag::T_A_Indices => {
                let subscript = &*node.cast::<A_Indices>();
                vec![subscript.lidx, subscript.uidx]
            }
            NodeTag::T_FuncCall => arguments(&*node.cast()),
            NodeTag::T_A_Star => unsupported("it has a * in place of a column", "For every row, give NULL."),
            NodeTag::T_SubLink => unsupported("it has a subquery", ONLY_COLUMNS),
            _ => unsupported(
                "it has a kind of expression that filters do not support",
                "Use columns, constants, operators and ordinary function calls, or filter in the reader.",
            ),
        }
    };
    children.into_iter().map(|child| (child, 1)).collect()
}

/// # Safety
/// `operator` must come from the parser.
unsafe fn operands_of_operator(operator: &pg_sys::A_Expr) -> Vec<Operand> {
    // SAFETY: the right side is NULL, a node, or the list of IN or BETWEEN.
    let right = unsafe {
        if pgrx::is_a(operator.rexpr, NodeTag::T_List) { items(operator.rexpr.cast()) } else { vec![operator.rexpr] }
    };
    let (left_repeats, right_repeats) = match operator.kind {
        A_Expr_Kind::AEXPR_IN => (right.len(), 1),
        A_Expr_Kind::AEXPR_BETWEEN | A_Expr_Kind::AEXPR_NOT_BETWEEN => (2, 1),
        A_Expr_Kind::AEXPR_BETWEEN_SYM | A_Expr_Kind::AEXPR_NOT_BETWEEN_SYM => (4, 2),
        _ => (1, 1),
    };
    let mut operands = vec![(operator.lexpr, left_repeats)];
    operands.extend(right.into_iter().map(|operand| (operand, right_repeats)));
    operands
}

/// # Safety
/// `call` must come from the parser.
unsafe fn arguments(call: &pg_sys::FuncCall) -> Vec<*mut Node> {
    if !call.over.is_null() {
        unsupported("window functions are not allowed", ONLY_COLUMNS);
    }
    if call.agg_star || call.agg_distinct || !call.agg_order.is_null() || !call.agg_filter.is_null() {
        unsupported("aggregate functions are not allowed", ONLY_COLUMNS);
    }
    // SAFETY: the arguments are nodes.
    unsafe { items(call.args) }
}

const ONLY_COLUMNS: &str = "A filter can use only the columns of one row of its own table.";

fn unsupported(message: &str, hint: &str) -> ! {
    fail(Code::ERRCODE_FEATURE_NOT_SUPPORTED, message, hint)
}

fn too_complex(message: String) -> ! {
    fail(Code::ERRCODE_STATEMENT_TOO_COMPLEX, message, "Simplify it, or leave it out and filter in the reader.")
}
