//! The status page. It loads nothing from elsewhere, and `maud` escapes all that it is given.

mod account;
mod advice;
mod chart;
mod frame;
mod overview;
mod words;

pub(super) use self::{
    account::{missed, payer},
    frame::{Page, REFRESH_SCRIPT},
    overview::overview,
};
