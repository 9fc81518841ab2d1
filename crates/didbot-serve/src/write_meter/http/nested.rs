//! Lets a meter that is layered on a router, and again on its parent, charge a request once.

use axum_core::extract::Request;
use didbot_budget::Route;
use smallvec::SmallVec;

/// In a request's extensions: the id of each meter that has decided on it, with the route that it
/// took the request for. A layer in between may rewrite the request into another route.
#[derive(Clone, Default)]
struct DecidedBy(SmallVec<[(u64, usize); 1]>);

pub(super) fn is_decided(request: &Request, meter: u64, route: &Route) -> bool {
    request.extensions().get::<DecidedBy>().is_some_and(|it| it.0.contains(&(meter, route.index)))
}

pub(super) fn set_decided(request: &mut Request, meter: u64, route: &Route) {
    request.extensions_mut().get_or_insert_default::<DecidedBy>().0.push((meter, route.index));
}
