//! Reads the server's lists and expression trees.

use std::ffi::c_void;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node};

/// Well above what analysis makes of a filter that we admit. One written straight into a publication can be deeper.
const MAX_DEPTH: usize = 500;

/// # Safety
/// `list` must be NULL or a list of nodes.
pub unsafe fn items(list: *mut pg_sys::List) -> Vec<*mut Node> {
    // SAFETY: a list has `length` cells.
    unsafe {
        let Some(list) = list.as_ref() else { return Vec::new() };
        (0..list.length as usize).map(|at| (*list.elements.add(at)).ptr_value.cast()).collect()
    }
}

/// Every node of an expression; `None` if it is nested too deeply.
///
/// It goes level by level. An error that passed through a recursive walker would be caught and raised again at each
/// level, each time with a backtrace if RUST_BACKTRACE is set.
///
/// # Safety
/// `expression` must be analysed.
pub unsafe fn nodes(expression: *mut Node) -> Option<Vec<*mut Node>> {
    #[pg_guard]
    unsafe extern "C-unwind" fn collect(child: *mut Node, found: *mut c_void) -> bool {
        if !child.is_null() {
            // SAFETY: the context is the vector below, to which no other reference is live.
            unsafe { (*found.cast::<Vec<*mut Node>>()).push(child) };
        }
        false
    }

    let mut found = vec![expression];
    let mut visited = 0;
    for _ in 0..MAX_DEPTH {
        let level = visited..found.len();
        if level.is_empty() {
            return Some(found);
        }
        visited = level.end;
        for at in level {
            let parent = found[at];
            // SAFETY: the node is part of the expression.
            unsafe { pg_sys::expression_tree_walker(parent, Some(collect), (&raw mut found).cast()) };
        }
    }
    None
}
