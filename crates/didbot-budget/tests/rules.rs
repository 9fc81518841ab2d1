//! The rules as the meter and the pacer ask them.

use didbot_budget::{Budget, Call, Cost, Rate, RouteBudget};

fn budget() -> Budget {
    let free = RouteBudget::new().with_path("POST", "/free/{id}").with_count_bytes(false);
    let budget = Budget::builder().max_batch_writes(3).max_body_bytes(100).calls(2, 5);
    budget.route("free", free.with_ops(7)).build().expect("a sound budget")
}

#[test]
fn a_call_is_priced_up_to_its_routes_limits_and_no_further() {
    let budget = budget();
    let price = |name, ops, bytes| {
        let mut call = Call::new(name);
        call.set_cost(ops, bytes);
        budget.rules().route(name).price(&call).map_err(|it| (it.unit, it.cost, it.max))
    };
    assert_eq!(price("applyWrites", 3, 100), Ok(Cost { ops: 3, bytes: 100 }));
    assert_eq!(price("applyWrites", 4, 100), Err(("ops", 4, 3)));
    assert_eq!(price("applyWrites", 3, 101), Err(("bytes", 101, 100)));
    assert_eq!(price("free", 4, 101), Ok(Cost { ops: 4, bytes: 0 }));
}

#[test]
fn a_built_in_route_is_found_behind_a_declared_one() {
    let (budget, path) = (budget(), "/free/com.atproto.repo.putRecord");
    assert_eq!(&*budget.rules().find("POST", path).unwrap().name, "free");
    assert_eq!(&*budget.rules().find_built_in("POST", path).unwrap().name, "putRecord");
}

#[test]
fn calls_refill_by_the_second() {
    assert_eq!(budget().rules().calls_rate(), Some(Rate::per_second(2, 5)));
}
