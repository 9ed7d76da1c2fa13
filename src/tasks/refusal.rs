//! A refusal as an ERROR, for the SQL calls that have no status to put it in.

use crate::pg::report::{Code, fail};
use crate::synapse::Refusal;

pub fn refuse(refusal: Refusal) -> ! {
    fail(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, refusal.cause, refusal.remedy)
}

pub trait OrRefuse<T> {
    fn or_refuse(self) -> T;
}

impl<T> OrRefuse<T> for Result<T, Refusal> {
    fn or_refuse(self) -> T {
        self.unwrap_or_else(|refusal| refuse(refusal))
    }
}
