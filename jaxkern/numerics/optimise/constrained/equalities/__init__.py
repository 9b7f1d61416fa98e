"""Newton steps under equalities alone, which never form the Hessian."""
