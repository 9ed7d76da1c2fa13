//! Statements on our own tables, the catalogues and the server's views.
//!
//! They may run as a superuser, so they must never reach a user's table. Their text has to be a literal, which cannot
//! hold the name of Synapse's schema, and the pinned `search_path` finds no table without that.

use std::time::Duration;

use super::{Arg, Oid, Row, Sql, server};

/// The cluster's first role.
pub(super) const SUPERUSER: Oid = Oid::from_u32(10);

/// As [`Sql`], for a text that is fixed when the library is compiled.
#[derive(Clone)]
pub struct LiteralSql(Sql);

impl Sql {
    pub fn as_extension_owner() -> LiteralSql {
        LiteralSql(Self::as_role(super::extension_owner()))
    }

    /// For the server's own views, which no other role may read.
    pub fn as_superuser() -> LiteralSql {
        LiteralSql(Self::as_role(SUPERUSER))
    }

    pub fn as_current_role() -> LiteralSql {
        LiteralSql(Self::as_role(server::current_role()))
    }
}

impl LiteralSql {
    pub fn planned_freely(&self) -> Self {
        Self(self.0.planned_freely())
    }

    pub fn with_lock_timeout(&self, lock_timeout: Duration) -> Self {
        Self(self.0.with_lock_timeout(lock_timeout))
    }

    pub fn execute(&self, text: &'static str, args: &[&dyn Arg]) -> i64 {
        self.0.execute(text, args)
    }

    pub fn rows<R: Row>(&self, text: &'static str, args: &[&dyn Arg]) -> Vec<R> {
        self.0.rows(text, args)
    }

    pub fn optional<R: Row>(&self, text: &'static str, args: &[&dyn Arg]) -> Option<R> {
        self.0.optional(text, args)
    }

    pub fn one<R: Row>(&self, text: &'static str, args: &[&dyn Arg]) -> R {
        self.0.one(text, args)
    }

    pub fn for_each<R: Row>(&self, text: &'static str, args: &[&dyn Arg], visit: impl FnMut(R)) -> i64 {
        self.0.for_each(text, args, visit)
    }

    pub fn in_frame<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.in_frame(work)
    }
}
