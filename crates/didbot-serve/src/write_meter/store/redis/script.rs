//! The Lua script, put together from its modules.

/// Redis has no `require`, so the script brings its own. A module runs when it is first needed.
macro_rules! script {
    ($($module:literal),*) => {
        concat!(
            "local modules, loaded = {}, {}\n",
            "local function require(name)\n",
            "  loaded[name] = loaded[name] or modules[name]()\n",
            "  return loaded[name]\n",
            "end\n",
            $("function modules.", $module, "()\n", include_str!(concat!("lua/", $module, ".lua")), "end\n",)*
            include_str!("lua/decide.lua"),
        )
    };
}

pub(super) const SCRIPT: &str = script!(
    "account",
    "amount",
    "amount_window",
    "bucket",
    "call_window",
    "counters",
    "named_bucket",
    "set",
    "shared_bucket"
);
