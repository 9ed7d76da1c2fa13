//! Which filters may be published. One that raises an error stops its slot at that row permanently, so this is a list
//! of what cannot fail, and everything else is rejected.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Node, NodeTag};

use super::tree::items;
use crate::pg::Oid;

/// The process that decodes evaluates a filter by recursion.
const MAX_DEPTH: u32 = 32;
const COMPARISONS: [&CStr; 6] = [c"=", c"<>", c"<", c"<=", c">", c">="];

/// Types whose comparisons are defined for every pair of values.
pub const PLAIN_TYPES: [Oid; 21] = {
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

pub const TOO_DEEP: &str = "is nested too deeply";
pub const UNSAFE_TYPE: &str = "compares values of a type whose comparisons are not known to be safe";
pub const MAY_FAIL: &str =
    "does more than compare columns with constants, so it might raise an error and stop the slot";

pub type Verdict = Result<(), &'static str>;

pub fn require(holds: bool, hazard: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(hazard) }
}

pub fn is_built_in(oid: Oid) -> bool {
    oid.to_u32() < pg_sys::FirstNormalObjectId
}

pub fn is_comparison(operator: Oid) -> bool {
    // SAFETY: takes any id, and gives NULL or a name.
    unsafe {
        let name = pg_sys::get_opname(operator);
        is_built_in(operator) && !name.is_null() && COMPARISONS.contains(&CStr::from_ptr(name))
    }
}

/// # Safety
/// `node` must be an analysed condition.
pub unsafe fn check_form(node: *mut Node, depth: u32) -> Verdict {
    require(depth <= MAX_DEPTH, TOO_DEEP)?;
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
    // SAFETY: the caller's promise.
    unsafe {
        check_column(column)?;
        let is_plain = PLAIN_TYPES.contains(&constant_type) && PLAIN_TYPES.contains(&pg_sys::exprType(column));
        require(is_plain, UNSAFE_TYPE)?;
        require(is_comparison(operator), MAY_FAIL)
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
