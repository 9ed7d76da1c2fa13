//! Which filters may be published. One that raises an error stops its slot at that row for good, so this is a list of
//! what cannot fail, and everything else is turned down.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node, NodeTag};

use crate::pg::Oid;

/// The process that decodes evaluates a filter by recursion.
const MAX_DEPTH: u32 = 32;
const COMPARISONS: [&CStr; 6] = [c"=", c"<>", c"<", c"<=", c">", c">="];

/// Types whose comparisons are defined for every pair of values.
const PLAIN_TYPES: [Oid; 21] = {
    use pg_sys::*;
    [
        BOOLOID,
        INT2OID,
        INT4OID,
        INT8OID,
        OIDOID,
        FLOAT4OID,
        FLOAT8OID,
        NUMERICOID,
        TEXTOID,
        VARCHAROID,
        BPCHAROID,
        NAMEOID,
        BYTEAOID,
        UUIDOID,
        INETOID,
        DATEOID,
        TIMEOID,
        TIMETZOID,
        TIMESTAMPOID,
        TIMESTAMPTZOID,
        INTERVALOID,
    ]
};

const MAY_FAIL: &str = "does more than compare columns with constants, so it might raise an error and stop the slot";

type Verdict = Result<(), &'static str>;

fn require(holds: bool, hazard: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(hazard) }
}

fn is_built_in(oid: Oid) -> bool {
    oid.to_u32() < pg_sys::FirstNormalObjectId
}

/// # Safety
/// `list` must be NULL or a list of nodes.
pub unsafe fn items(list: *mut pg_sys::List) -> Vec<*mut Node> {
    // SAFETY: a list has `length` cells.
    unsafe {
        let Some(list) = list.as_ref() else { return Vec::new() };
        (0..list.length as usize).map(|at| (*list.elements.add(at)).ptr_value.cast()).collect()
    }
}

/// # Safety
/// `raw` must be a raw parse tree.
pub unsafe fn has_subquery(raw: *mut Node) -> bool {
    #[pg_guard]
    unsafe extern "C-unwind" fn find(node: *mut Node, _context: *mut c_void) -> bool {
        // SAFETY: the walker passes NULL or a node.
        unsafe {
            !node.is_null()
                && ((*node).type_ == NodeTag::T_SubLink
                    || pg_sys::raw_expression_tree_walker(node, Some(find), null_mut()))
        }
    }
    // SAFETY: the caller's promise.
    unsafe { find(raw, null_mut()) }
}

/// Whether the constant parts may be worked out once and for all, without running anybody's code.
///
/// # Safety
/// `expression` must be analysed.
pub unsafe fn check_calls(expression: *mut Node) -> Verdict {
    #[pg_guard]
    unsafe extern "C-unwind" fn is_foreign(function: Oid, _context: *mut c_void) -> bool {
        !is_built_in(function)
    }

    #[pg_guard]
    unsafe extern "C-unwind" fn find(node: *mut Node, _context: *mut c_void) -> bool {
        // SAFETY: the walker passes NULL or a node.
        unsafe {
            // Simplifying turns COLLATE into a node that is written out without it.
            !node.is_null()
                && (matches!((*node).type_, NodeTag::T_CollateExpr | NodeTag::T_CoerceToDomain)
                    || pg_sys::check_functions_in_node(node, Some(is_foreign), null_mut())
                    || pg_sys::expression_tree_walker(node, Some(find), null_mut()))
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        require(!find(expression, null_mut()), "uses COLLATE, or a function, operator or domain that is not built in")?;
        require(!pg_sys::contain_mutable_functions(expression), "depends on the time, a setting or chance")
    }
}

/// # Safety
/// `node` must be an analysed condition.
pub unsafe fn check_form(node: *mut Node, depth: u32) -> Verdict {
    require(depth <= MAX_DEPTH, "is nested too deeply")?;
    // SAFETY: each node is cast to the type that its tag names; a DistinctExpr is an OpExpr.
    unsafe {
        match (*node).type_ {
            NodeTag::T_Const => Ok(()),
            NodeTag::T_Var => check_column(node),
            NodeTag::T_NullTest => check_column((*node.cast::<pg_sys::NullTest>()).arg.cast()),
            NodeTag::T_BooleanTest => check_form((*node.cast::<pg_sys::BooleanTest>()).arg.cast(), depth + 1),
            NodeTag::T_BoolExpr => items((*node.cast::<pg_sys::BoolExpr>()).args)
                .into_iter()
                .try_for_each(|arg| check_form(arg, depth + 1)),
            NodeTag::T_OpExpr | NodeTag::T_DistinctExpr => {
                let call = &*node.cast::<pg_sys::OpExpr>();
                match items(call.args)[..] {
                    [constant, column] | [column, constant] if (*constant).type_ == NodeTag::T_Const => {
                        check_comparison(call.opno, column, pg_sys::exprType(constant))
                    }
                    _ => Err(MAY_FAIL),
                }
            }
            NodeTag::T_ScalarArrayOpExpr => {
                let call = &*node.cast::<pg_sys::ScalarArrayOpExpr>();
                match items(call.args)[..] {
                    [column, list] if (*list).type_ == NodeTag::T_Const => {
                        check_comparison(call.opno, column, pg_sys::get_element_type(pg_sys::exprType(list)))
                    }
                    _ => Err(MAY_FAIL),
                }
            }
            _ => Err(MAY_FAIL),
        }
    }
}

/// # Safety
/// `column` must be an analysed expression.
unsafe fn check_comparison(operator: Oid, column: *mut Node, constant_type: Oid) -> Verdict {
    // SAFETY: the caller's promise. A built-in operator always has a name.
    unsafe {
        check_column(column)?;
        let is_plain = PLAIN_TYPES.contains(&constant_type) && PLAIN_TYPES.contains(&pg_sys::exprType(column));
        require(is_plain, "compares values of a type whose comparisons are not known to be safe")?;
        require(is_built_in(operator) && COMPARISONS.contains(&CStr::from_ptr(pg_sys::get_opname(operator))), MAY_FAIL)
    }
}

/// # Safety
/// `node` must be an analysed expression.
unsafe fn check_column(mut node: *mut Node) -> Verdict {
    // SAFETY: each node is cast to the type that its tag names.
    unsafe {
        // As from varchar to text: no code runs.
        if (*node).type_ == NodeTag::T_RelabelType {
            node = (*node.cast::<pg_sys::RelabelType>()).arg.cast();
        }
        require((*node).type_ == NodeTag::T_Var, MAY_FAIL)?;
        let column = &*node.cast::<pg_sys::Var>();
        require(column.varattno > 0, "uses a system column or the whole row")?;
        require(
            is_built_in(column.vartype) && is_built_in(column.varcollid),
            "uses a column whose type or collation is not built in",
        )
    }
}
