package bench.measure;

/** Ends a run without a figure. */
final class Unfinished extends RuntimeException {
    static final String WRONG = "wrong output";
    private static final long serialVersionUID = 1;

    /** What the table says in the figure's place. */
    final String outcome;

    Unfinished(String outcome, String detail) {
        super(detail);
        this.outcome = outcome;
    }
}
